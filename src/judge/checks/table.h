/* Every check, as SC_CHECK(name, when it runs): the function sc_check_NAME() in NAME.c. The order decides
 * only how findings and notes are listed. */

/* Are the runs the same job, and soundly set up? */
SC_CHECK(capture, SC_ALWAYS)
SC_CHECK(seam, SC_ALWAYS)
SC_CHECK(start, SC_ALWAYS)
SC_CHECK(precision, SC_ALWAYS)
SC_CHECK(module_settings, SC_ALWAYS)
SC_CHECK(optimizers, SC_IN_TRAINING)
SC_CHECK(clip_settings, SC_IN_TRAINING)
SC_CHECK(lock_step, SC_ALWAYS)
SC_CHECK(skips, SC_IN_TRAINING)
SC_CHECK(batch_groups, SC_ALWAYS)
SC_CHECK(batch, SC_ALWAYS)
SC_CHECK(labels, SC_ALWAYS)
SC_CHECK(recomputation, SC_ALWAYS)
SC_CHECK(random_masks, SC_ALWAYS)
SC_CHECK(host_draws, SC_ALWAYS)
SC_CHECK(dropout_seeds, SC_ALWAYS)
SC_CHECK(buffers, SC_ALWAYS)

/* Do they agree? */
SC_CHECK(loss, SC_IN_TRAINING)
SC_CHECK(gradients, SC_IN_TRAINING)
SC_CHECK(blocks, SC_ON_AGREEMENT)
SC_CHECK(faint_parts, SC_IN_TRAINING)
SC_CHECK(updates, SC_IN_TRAINING)
SC_CHECK(token_losses, SC_IN_TRAINING)
SC_CHECK(copies, SC_IN_TRAINING)
SC_CHECK(state, SC_ON_AGREEMENT)
SC_CHECK(outputs, SC_IN_INFERENCE)

/* If not, is there a harmless reason? */
SC_CHECK(batch_norm, SC_ON_MISMATCH)
SC_CHECK(clip_threshold, SC_ON_MISMATCH)
SC_CHECK(narrow_sums, SC_ON_MISMATCH)
SC_CHECK(coarse_kernel, SC_ON_MISMATCH)
SC_CHECK(rounding_edge, SC_ON_MISMATCH)
SC_CHECK(kernel_noise, SC_ON_MISMATCH)
SC_CHECK(late_sums, SC_IN_TRAINING)

/* Does the comparison mean anything? */
SC_CHECK(free_steps, SC_ON_AGREEMENT)
SC_CHECK(window, SC_ON_AGREEMENT)
SC_CHECK(testable, SC_ON_AGREEMENT)
SC_CHECK(unsure_factor, SC_ON_AGREEMENT)
SC_CHECK(branches, SC_ON_AGREEMENT)
SC_CHECK(resolution, SC_ALWAYS)
SC_CHECK(twin, SC_ALWAYS)
SC_CHECK(test_twin, SC_ON_AGREEMENT)
SC_CHECK(lead_in, SC_ALWAYS)
