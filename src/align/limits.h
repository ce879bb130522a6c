/* The numbers that tune alignment, recording and reruns. In tests/unit/c, test_align_limits.c, test_route.c
 * and test_rounds.c fail if one is doubled or halved. */
#ifndef SC_ALIGN_LIMITS_H
#define SC_ALIGN_LIMITS_H
/* clang-format off */

/* Finding a piece of a weight by its values */
#define SC_SEED_VALUES 4             /* equal values in a row that chance does not give; twice as many in 16 bits */
#define SC_SEED_SIGNS 64             /* the same, where the reference kept only signs */
#define SC_LONG_LINE 256             /* a shorter one may be fused from narrow parts, so its seed has half the signs */
#define SC_CAST_SLACK 1.01           /* times the roundoff: a value may have been cast twice */
#define SC_SEAM_SLACK 8              /* the same, between weights that two layouts have updated for a few steps */
#define SC_CAST_FLOOR 0x1p-24        /* the spacing of fp16 near zero */
#define SC_SAMPLED_ROWS 8            /* that set a block's width: one row can run on by chance, several do not */
#define SC_MOST_CANDIDATES 64        /* blocks grown from one seed; more means repeated values, and any will do */
#define SC_MISSES_INSIDE 2           /* after these, only the edges of weights are searched, which is cheap */
#define SC_MISSES_BEFORE_SKIPPING 3  /* rows that were found nowhere: the weight is probably new */
#define SC_SKIP_PARTS 16             /* it is then tried at so many rows; a block found later grows back up */
#define SC_MOST_SIGN_SEARCHES 16     /* for a piece: weights that are nearly the same have equal signs all over */
#define SC_SEARCH_BUDGET (1 << 27)   /* values that a rank reads in weights of other names: about a second */

/* Finding it by its neighbours or its gradient */
#define SC_FEW_VALUES 8              /* a search by value can miss so small a piece, so its neighbours may place it */
#define SC_MATRICES_PASSED 3         /* on the way from a placed neighbour: Q, K and V may be one in the test */
#define SC_NEIGHBOURS_ASKED 8        /* which shard they are: about one layer's weights */
#define SC_LOOK_AHEAD 4              /* free weights tried in order of calls: a fused one takes up to three */
#define SC_MOST_SHARDS 1024          /* tried by value, far past any tensor-parallel size */
#define SC_MOST_GRADIENT_SHARDS 256  /* tried by gradient, which costs more */
#define SC_MOST_EQUAL_WEIGHTS 1024   /* told apart by gradient: the time grows with their square */
#define SC_SETTLED_MISFIT 1e-3       /* 1 - cosine under which a gradient is surely in its place */
#define SC_SAME_MISFIT 0.05          /* and up to which it may move: unrelated gradients are at right angles */
#define SC_CLEARLY_BETTER 0.25       /* of a misfit or a squared distance: half the error */
#define SC_CHANCE_MATCH 1e-5         /* how often a short vector may leave its namesake by chance */
#define SC_COPY_ERROR 0.125          /* between gradients of copies in a reference; those of shards are unrelated */

/* Relating activations */
#define SC_ROW_REACH 4               /* times the tolerance: a row's few sampled values are noisier than all */
#define SC_LEAST_ROW_REACH 1e-3      /* a row that is a little wrong is still that row */
#define SC_MOST_ROW_REACH 0.25       /* further than this, unrelated rows match */
#define SC_ROW_SEARCH_BUDGET (1 << 26) /* rows compared; then rows follow their neighbours' order */
#define SC_MISSED_ROWS 256           /* beyond twice those found: the tensors are unrelated */
#define SC_REMEMBERED_MAPS 4         /* of rows or columns, tried first: a layer has about so many orders */
#define SC_MOST_CHUNKS 64            /* plain slices of the features that are tried */
#define SC_FACTOR_TOLERANCE 0.125    /* of the tolerance: a gradient's factor nearer 1 is not worth taking out */
#define SC_WRONG_ROW 2               /* times the tolerance: single rows scatter more than their tensor */
#define SC_FAR_OFF_ROW 16            /* times the tolerance: one such token among thousands makes a tensor wrong */
#define SC_BETTER_MAP 0.9            /* of the error, to displace a likelier map */
#define SC_BETTER_SUM 0.7            /* of the error, for a wrong sum over ranks to displace its terms */
#define SC_ROWS_FOR_AN_OFFSET 4      /* with fewer, any error looks like one vector added to each */
#define SC_OFFSET_LEFTOVER 1e-4      /* of the squared error: the sums that take it out are good to 1e-5 */
#define SC_LOSS_SHRINKS 8            /* an output this much smaller than the logits may be the losses */

/* Steering. A stored reference was steered by these, so a change needs a new trace format. */
#define SC_STAND_IN_SIZE 0x1p-7F     /* like a real gradient, and far above Adam's epsilon */
#define SC_STIRRED_ZERO 0x1p-4       /* a bias that shows in 16 bits, and does not swamp its layer */
#define SC_STIRRED_FRACTION 0x1p-3   /* the same for a norm's weight */
#define SC_KEY_SAMPLES 61            /* places that show two runs were steered alike; a prime fits no stride */
#define SC_IDLE_LOSS 0x1p-16         /* the factor on the loss that keeps any usual clip from acting */
#define SC_IDLE_LOSS_SCALED 0x1p-6   /* in fp16 with a loss scale, where small gradients underflow */
#define SC_IDLE_LOSS_FP16 0x1p-2     /* and without one */
#define SC_CLIP_EXCESS 2.0 /* of the last step's expected norm over the threshold: batches differ */
#define SC_LARGEST_LOSS 16.0 /* to get there; a threshold that is further off is not meant to be reached */

/* Replaying a choice of experts */
#define SC_TOKEN_REACH 4096          /* roundoffs that a token may have moved: far less than to any other token */
#define SC_MOST_TOKEN_REACH 0.125    /* the same in 16 bits */
#define SC_TIE_WIDTH 2               /* reaches of a score: each of the two may have moved */
#define SC_OFFSET_TOKENS 32          /* that all move one way: rounding does so once in 2^31 */
#define SC_LEAST_OFFSET 0x1p-4       /* of the reach: rounding a constant moves all tokens alike, but less */

/* Recording sketches */
#define SC_SMALLEST_SKETCHED 4096    /* values: alignment may need the gradient of a smaller weight in full */
#define SC_NARROWEST_OUTLINED 32     /* values in a row: fewer signs do not place a shard */
#define SC_SIGN_CHANGES 3            /* values at most to a change of sign; random signs change at every second */
#define SC_HEAD_VALUES 8192          /* kept from around a dropout: they show whether ranks draw one mask */
#define SC_MOST_HEADS 6              /* such modules: those of about two layers */
#define SC_LARGEST_QUEUED (1 << 20)  /* bytes: a larger tensor is worth waiting for the GPU */
#define SC_SMALLEST_RELEASED (1 << 16) /* bytes: smaller tensors share pages, and releasing those costs more */

/* Reruns */
#define SC_CLOSER_LOOK_ALLOWANCE 4   /* times `--trace auto`'s limit: this recording is known to be needed */
#define SC_USABLE_DISK 0.5           /* of the free space, so that the user's own job can still write */
#define SC_RIGHT_LAYOUT_ERROR 0.3    /* a wrong fused layout mixes unrelated rows: it is off by its whole size */
#define SC_RIGHT_LAYOUT_LEAD 2       /* and wrong layouts are all about equally wrong */
#define SC_COUNT_FACTOR 1.5          /* two batches' token counts differ by less; a wrong divisor is 2 or more */
#define SC_FACTOR_ERROR 0.02         /* how well a factor is measured in 16 bits */

/* clang-format on */
#endif
