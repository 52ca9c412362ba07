# Time losmix from a data frame to the mode and its covariance. location_scale.py runs this,
# with the rows as CSV on standard input and the number of repeats as the argument.

suppressMessages(library(losmix))
rows <- read.csv(file("stdin"))

fit_once <- function() {
  elapsed <- system.time({
    marginal <- mnix_marg(id = rows$id, y = rows$y, X = as.matrix(rows[c("x1", "x2", "x3")]))
    with_gradient <- function(psi) structure(marginal$fn(psi), gradient = marginal$gr(psi))
    psi <- suppressWarnings(nlm(with_gradient, marginal$par))$estimate
    solve(marginal$he(psi))
  })
  c(
    "wall s" = elapsed[["elapsed"]],
    "cpu s" = elapsed[["user.self"]] + elapsed[["sys.self"]],
    nu = exp(psi[[length(psi) - 1]])
  )
}

repeats <- as.integer(commandArgs(trailingOnly = TRUE))
write.csv(t(replicate(repeats, fit_once())), row.names = FALSE)
