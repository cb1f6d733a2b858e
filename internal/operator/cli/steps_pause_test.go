package cli

import "testing"

func TestPauseAndResumeAreShownAndPostedOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.run("steps", "pause", "shop/chrage").want(exitFailure, "shop/chrage is not registered")
	f.run("steps", "resume", "shop/charge").want(exitOK, "is not paused. Nothing changed.")
	f.wantRevision("shop/charge", 1)

	f.run("steps", "pause", "shop/charge", "--by", "ada").want(exitOK, "paused, at revision 2")
	f.run("steps", "pause", "shop/charge").want(exitOK, "already paused")
	f.run("steps").want(exitOK, "shop/charge 2 orders payments sender paused")
	f.run("steps", "shop/charge").want(exitOK, "charge: # paused", "paused: false -> true")
	f.run("steps", "resume", "shop/charge", "--by", "bob").want(exitOK, "resumed, at revision 3")
	f.run("thread", "show", "shop").want(exitOK, "ada paused the step shop/charge", "bob resumed the step shop/charge")
}
