"""Label tables: `formats` reads the cells, `columns` finds what they hold, and `images` finds the files."""
