package main

var simulation = test{"internal/sim", "TestGuaranteesHoldInEveryHistory"}

// ledgerTest is a test in package ledger, and the simulation.
func ledgerTest(name string) []test { return []test{{"ledger", name}, simulation} }

// mutations may break any package's files, and name any package's tests. An
// overlay reaches only what go test compiles, not a binary that a test builds.
var mutations = []mutation{
	{
		name:    "G1: an uncertain operation may be claimed again",
		file:    "ledger/claim.go",
		old:     "doubtful := d.op.State == pb.State_STATE_UNCERTAIN && !d.canRepeat()",
		new:     "doubtful := false",
		killers: ledgerTest("TestG1LapsedLeaseNeverGrantsSecondClaim"),
	},
	{
		name:    "G1: a repeat may run past the end of the window",
		file:    "ledger/evidence.go",
		old:     "!d.now.Add(d.agreement.GetRunTimeout().AsDuration()).After(end)",
		new:     "!d.now.After(end)",
		killers: ledgerTest("TestG1RepeatNeedsRunTimeoutOfTheWindowLeft"),
	},
	{
		name:    "G1: a repeated Claim is granted after its lease is gone",
		file:    "ledger/claim.go",
		old:     "running(own.Claim) && !settled(d.op)",
		new:     "!settled(d.op)",
		killers: ledgerTest("TestClaimRepeatedAfterAVerdictIsNotGranted"),
	},
	{
		name:    "G2: both sides own the retries",
		file:    "ledger/attempt.go",
		old:     "	case passive:\n		return d.refuse(pb.Reason_REASON_PASSIVE_RETRY), nil",
		new:     "	case passive && roundOpen(d.op) && d.op.State == pb.State_STATE_PENDING && !d.attemptOpen():\n		return d.issue(req), nil",
		killers: ledgerTest("TestG2OnlyTheOwnerRetries"),
	},
	{
		name:    "G2: a second attempt may open beside the first",
		file:    "ledger/attempt.go",
		old:     "	case d.attemptOpen():",
		new:     "	case false:",
		killers: ledgerTest("TestG2OneAttemptIsOpenAtATime"),
	},
	{
		name:    "G2: a round has one attempt too many",
		file:    "ledger/round.go",
		old:     "made >= d.agreement.GetMaxAttempts()",
		new:     "made > d.agreement.GetMaxAttempts()",
		killers: ledgerTest("TestG2AttemptsCountOverAllCalls"),
	},
	{
		name:    "G2: a hop may forward one permit twice",
		file:    "ledger/attempt.go",
		old:     "attempt == nil || i >= 0 && !bytes.Equal(attempt.Forwards[i].Token, req.Token)",
		new:     "attempt == nil || bytes.Equal(nil, req.Token)",
		killers: ledgerTest("TestHopForwardsEachPermitOnce"),
	},
	{
		name:    "G3: a resend ignores a running claim",
		file:    "ledger/attempt.go",
		old:     "	case d.op.State == pb.State_STATE_PROCESSING:",
		new:     "	case false:",
		killers: ledgerTest("TestG3RecordedStateDecidesNotTheError"),
	},
	{
		name:    "G4: the sender's payload is not compared",
		file:    "ledger/attempt.go",
		old:     "conflict := differs(known, req.Fingerprint)",
		new:     "conflict := false",
		killers: ledgerTest("TestG4ChangedPayloadConflictsInEveryState"),
	},
	{
		name:    "G4: the receiver's payload is not compared once the outcome is stored",
		file:    "ledger/claim.go",
		old:     "if differs(d.op.ReceiverFingerprint, req.Fingerprint) &&",
		new:     "if !settled(d.op) && differs(d.op.ReceiverFingerprint, req.Fingerprint) &&",
		killers: ledgerTest("TestG4ChangedPayloadConflictsInEveryState"),
	},
	{
		name:    "G5: a late success replaces the stored outcome",
		file:    "ledger/complete.go",
		old:     "	if settled(d.op) {\n		return false",
		new:     "	if false {\n		return false",
		killers: ledgerTest("TestG5ReplayGetsTheOriginalOutcome"),
	},
	{
		name:    "G6: the seal leaves the last permit live",
		file:    "ledger/decision.go",
		old:     "	d.voidPermits()\n	d.enter(pb.State_STATE_NOT_APPLIED)",
		new:     "	d.enter(pb.State_STATE_NOT_APPLIED)",
		killers: ledgerTest("TestG6SealVoidsEveryPermit"),
	},
	{
		name:    "G6: Status shows a seal before it is written",
		file:    "ledger/view.go",
		old:     "	for i, attempt := range view.Attempts {",
		new:     "	(&decision{op: view, agreement: a, now: now, stamp: timestamppb.New(now), changed: true}).advance()\n	for i, attempt := range view.Attempts {",
		killers: ledgerTest("TestG6NotAppliedShowsOnlyOnceItIsWritten"),
	},
	{
		name:    "G7: the end of a round seals an uncertain operation",
		file:    "ledger/round.go",
		old:     "if d.op.State == pb.State_STATE_PENDING {",
		new:     "if d.op.State == pb.State_STATE_PENDING || d.op.State == pb.State_STATE_UNCERTAIN {",
		killers: ledgerTest("TestG7UncertainOutlastsEveryDeadline"),
	},
	{
		name:    "G7: an uncertain operation is purged",
		file:    "ledger/deadline.go",
		old:     " || op.GetState() == pb.State_STATE_UNCERTAIN || roundOpen(op)",
		new:     " || roundOpen(op)",
		killers: ledgerTest("TestG7UncertainOutlastsEveryDeadline"),
	},
	{
		name:    "G7: a look from before run_timeout may deny a claim",
		file:    "ledger/deadline.go",
		old:     "d.outdate()",
		new:     "d.touch()",
		killers: ledgerTest("TestVerdictFromALookBeforeRunTimeoutIsRefused"),
	},
	{
		name:    "G7: a request to a third party is over once the call has returned",
		file:    "ledger/evidence.go",
		old:     "c.Overdue || !a.GetExternal() && !repeatable(a)",
		new:     "c.Overdue || !repeatable(a)",
		killers: ledgerTest("TestReturnedCallMayStillLand"),
	},
	{
		name:    "G7: fencing one claim speaks for all",
		file:    "ledger/resolve.go",
		old:     "!slices.Contains(req.FencedAttempts, attempt.Number)",
		new:     "attempt != nil && len(req.FencedAttempts) == 0",
		killers: ledgerTest("TestFencingOneClaimSaysNothingOfAnother"),
	},
	{
		name:    "G7: a release clears an earlier claim's doubt",
		file:    "ledger/complete.go",
		old:     "pb.Outcome_OUTCOME_NOT_APPLIED && alone:",
		new:     "pb.Outcome_OUTCOME_NOT_APPLIED:",
		killers: ledgerTest("TestLaterReleaseDoesNotClearEarlierDoubt"),
	},
	{
		name:    "G8: a repeated ending rewrites the log",
		file:    "ledger/attempt.go",
		old:     "if attempt.End != nil {",
		new:     "if false {",
		killers: ledgerTest("TestG8EverySendIsLoggedBeforeItLeaves"),
	},
	{
		name:    "G8: a new attempt replaces the one before it",
		file:    "ledger/log.go",
		old:     "append(d.op.Attempts, attempt)",
		new:     "append(d.op.Attempts[:0], attempt)",
		killers: ledgerTest("TestG8EverySendIsLoggedBeforeItLeaves"),
	},
}
