"""What has come of jobs, for their owners: results, groups of failures, the cache of calls, and notifications."""
