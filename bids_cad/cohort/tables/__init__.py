"""Read text tables and workbooks, tolerating the variations of real study files."""
