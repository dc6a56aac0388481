"""What the records show, as pure functions of them."""
