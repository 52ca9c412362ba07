# Fit the PBC model with mixAK. Arguments: data file, output file, kept draws, thinning.
# Writes the draws, with the clusters ordered by bilirubin, and prints the CPU seconds.
suppressMessages(library(mixAK))
arguments <- commandArgs(trailingOnly = TRUE)
visits <- read.csv(arguments[1])
thin <- as.integer(arguments[4])
set.seed(1)
invisible(capture.output(time <- system.time(fit <- GLMM_MCMC(
  y = visits[c("lbili", "platelet", "spiders")],
  dist = c("gaussian", "poisson(log)", "binomial(logit)"),
  id = visits$id,
  x = list("empty", "empty", visits$month),
  z = list(visits$month, visits$month, "empty"),
  random.intercept = rep(TRUE, 3),
  prior.b = list(Kmax = 2),
  nMCMC = c(burn = ceiling(1000 / thin), keep = as.integer(arguments[3]), thin = thin, info = 1e6),
  PED = FALSE
))))

packed <- function(column) {  # one covariance matrix as SDs and correlations
  covariance <- SP2Rect(column, 5)
  c(sqrt(diag(covariance)), cov2cor(covariance)[lower.tri(covariance)])
}
draws <- t(sapply(seq_len(nrow(fit$w_b)), function(k) {
  means <- matrix(fit$mu_b[k, ], 5)
  clusters <- order(means[1, ])
  covariances <- apply(matrix(fit$Sigma_b[k, ], 15)[, clusters], 2, packed)
  c(fit$w_b[k, clusters[1]], means[, clusters], covariances, fit$alpha[k, ], fit$sigma_eps[k, ])
}))
write.csv(draws, arguments[2], row.names = FALSE)
cat(time[["user.self"]] + time[["sys.self"]])
