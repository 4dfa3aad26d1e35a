from nbprof.model.data import ComparisonData, ProfileData

__all__ = ["ComparisonData", "ProfileData"]
