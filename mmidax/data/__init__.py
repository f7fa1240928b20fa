"""Read, check and stream cells. The only part of the package that knows file formats."""
