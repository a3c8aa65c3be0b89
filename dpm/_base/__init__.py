"""What every other layer needs: errors, checks, pickles, hosts, connections and the MPI library."""
