"""The one pipeline: plan, train what is missing, calibrate, evaluate and write."""
