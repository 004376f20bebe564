"""Changes each setting that the Python libraries read, and requires their result or a refusal that names it."""
