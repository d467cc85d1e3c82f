"""Update rules, and the tiled pass that applies them."""
