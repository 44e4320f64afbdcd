"""From folders of files to the fields of samples."""
