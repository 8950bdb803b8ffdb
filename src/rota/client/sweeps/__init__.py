"""Reading the tables and lists behind --params and --each."""
