"""A live run: connects the pool to the scheduler, the mailboxes and the journal."""
