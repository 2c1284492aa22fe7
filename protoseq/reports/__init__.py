"""Many runs: finding and grouping their results, and the statistics, tables and figures."""
