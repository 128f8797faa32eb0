"""What two or more protocols share, such as sampling fields, tools and the `Responder`."""
