"""Reading images from any source into one layout and one scale of pixels. Start with `loader`."""
