"""Tables, numbers and JSON in text, for datasets, imported histories and fleets alike."""
