"""Join the phenotype tables and clinical visits to the scans."""
