"""Looking at runs from their folders alone: the report, and where two of them part."""
