"""Files to samples: readers, schemas, chat rendering, the token store and the sample order."""
