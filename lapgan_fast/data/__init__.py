"""Images from any source, in one layout and on one scale."""
