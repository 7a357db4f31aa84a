"""What pods and claims hold, as the stored records tell."""
