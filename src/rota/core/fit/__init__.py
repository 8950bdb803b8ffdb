"""Does this fit there: the checks that placement, admission, the autoscaler and `rota why` share."""
