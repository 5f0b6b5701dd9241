"""The caller's arrays that a job reads, and how the job gets the values that they had at the call."""
