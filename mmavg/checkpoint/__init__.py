"""The file format: writing, safe reading and other tools' layouts."""
