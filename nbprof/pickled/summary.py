from nbprof.model.summary import Failure, Finding, Limit, MemoryBudget, Summary

__all__ = ["Failure", "Finding", "Limit", "MemoryBudget", "Summary"]
