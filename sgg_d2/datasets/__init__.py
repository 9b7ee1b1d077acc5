"""Opening, joining, checking and converting datasets, whatever their format."""
