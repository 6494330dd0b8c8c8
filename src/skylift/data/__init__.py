"""Files to batches: readers, schemas, chat templates, the token store, the sample order and sequence packing."""
