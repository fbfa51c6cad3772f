"""The fidelity sweep: does a deferred model come out as plain construction would have built it?"""
