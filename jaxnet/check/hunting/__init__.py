"""Looking for the input at which a gradient fails, and making it small."""
