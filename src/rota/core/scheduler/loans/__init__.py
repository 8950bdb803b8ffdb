"""Tasks that wait in rota lend their CPUs: who lends to whom, and the phase of a pass in which jobs borrow."""
