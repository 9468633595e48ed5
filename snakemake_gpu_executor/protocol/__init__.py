"""What passes between processes and hosts: messages, mailboxes, and the folders that hold them."""
