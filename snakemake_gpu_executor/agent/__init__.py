"""What runs inside an allocation: the agent, its workers, and the tasks of a job."""
