"""Large values that the server holds for an Executor: results that are not yet fetched, and what calls share."""
