"""What runs inside an allocation: the agent, a worker in each step, a supervisor for each job, and its tasks."""
