"""What made a record: digests of the code, the data and the weights behind its figures."""
