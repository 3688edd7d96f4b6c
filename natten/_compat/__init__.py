"""The spellings of earlier NATTEN releases, translated into the one API of this package."""
