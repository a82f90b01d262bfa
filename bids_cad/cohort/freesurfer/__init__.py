"""FreeSurfer's and FastSurfer's subject directories and statistics."""
