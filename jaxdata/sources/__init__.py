"""Random-access tables of named fields, and the file formats that they are read from."""
