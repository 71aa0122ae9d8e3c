"""Standard errors, hypothesis tests and intervals for least-squares fits."""
