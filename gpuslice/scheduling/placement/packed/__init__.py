"""The packed policy: a placement costs what it takes away from the pods that are yet to come."""
