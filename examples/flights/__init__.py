"""A year of departures from New York, counted by hour and airport."""
