"""From the config to the cells of a study."""
