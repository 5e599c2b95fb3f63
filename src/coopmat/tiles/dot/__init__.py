"""`coopmat.dot`, with one file for each matrix unit."""
