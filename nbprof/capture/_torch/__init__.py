"""Every private torch name that nbprof uses. Checked on torch 2.5, 2.11 and 2.14."""
