"""From the URLs of a chat's images to the pixels and tokens that a worker takes."""
