package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestPostIsShownAsTextAndCannotPassForAnother(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	forged := "Post 9, 2026-03-01 06:00:00 UTC, revision 2 of shop/charge, by serve"
	f.pipe("\ufeffAgreed.\r\n\r\n"+forged+"\r\nun\u200bseen\r\n", "thread", "post", "shop", "-", "--by", "dana", "--reply-to", "1").want(exitOK, "Added post 4", "as dana")
	shown := f.run("thread", "show", "shop").want(exitOK, "Who retries: Only orders", "Post 4, 2026-03-01 06:00:00 UTC, in reply to post 1, by dana | Agreed.", `un\u200bseen`)
	if !strings.Contains(shown.stdout, "\n  | "+forged) {
		t.Errorf("the text is not set apart:\n%s", shown.stdout)
	}
	f.run("thread", "show", "shop", "--json").want(exitOK, `"replyTo": "1"`)
}

func TestThreadCommandsNameWhatIsWrong(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.run("thread", "show", "shop/charge").want(exitWrongCall, "its thread is that of the workflow shop")
	f.run("thread", "show", "sohp").want(exitFailure, "workflow sohp has no steps")
	f.run("thread", "post", "shop").want(exitWrongCall, "missing TEXT")
	f.run("thread", "post", "shop", "\x1b[2J", "--by", "dana").want(exitFailure, "control character")
	f.run("thread", "post", "shop", "caf\xe9").want(exitFailure, "not UTF-8")
	f.pipe(strings.Repeat("x", 5<<20), "thread", "post", "shop", "-").want(exitFailure, "too long")
	f.run("thread", "export", "shop", "--format", "pdf").want(exitWrongCall, "use markdown, json or html")
	f.run("thread", "export", "shop", "-o", filepath.Join(t.TempDir(), "shop.pdf")).want(exitWrongCall, "add --format")
	f.pipe(shopAgreements, "thread", "verify", "-").want(exitFailure, "not from `retryledger thread export`")

	kept := scratchFile(t, "kept.md", "an earlier export")
	f.run("thread", "export", "sohp", "-o", kept).want(exitFailure)
	if data, _ := os.ReadFile(kept); string(data) != "an earlier export" {
		t.Errorf("a failed export left %q", data)
	}
}

func TestExportVerifiesOfflineAndOnlineUntilItIsEdited(t *testing.T) {
	t.Parallel()
	f, other := newFixture(t), newFixture(t)
	f.run("thread", "post", "shop", "Agreed.", "--by", "dana").want(exitOK)
	other.run("thread", "post", "shop", "Refused.", "--by", "dana").want(exitOK)
	for extension, start := range map[string]string{"md": "# The thread", "json": "{", "html": "<!doctype html>"} {
		file := filepath.Join(t.TempDir(), "shop."+extension)
		f.run("thread", "export", "shop", "-o", file).want(exitOK, "Exported 4 posts")
		data, err := os.ReadFile(file)
		f.must(err)
		if printed := f.run("thread", "export", "shop", "--format", extension).stdout; printed != string(data) || !strings.HasPrefix(printed, start) {
			t.Errorf("the %s export is %.100q", extension, printed)
		}
		runLine(t.Context(), t, "", "thread", "verify", file).want(exitOK, "Intact: 4 posts", "Checked offline")
		f.run("thread", "verify", file).want(exitOK, "the same as on the server")
		other.run("thread", "verify", file).want(exitFailure, "post 4 was changed").without("Intact")
		edited := strings.Replace(string(data), "Only payments", "Only cards", 1)
		runLine(t.Context(), t, edited, "thread", "verify", "-", "--json").want(exitFailure, `"intact": false`, `"changedPost": 2`)
	}
	export := f.run("thread", "export", "shop").stdout
	f.run("thread", "post", "shop", "One more.", "--by", "dana").want(exitOK)
	f.pipe(export, "thread", "verify", "-").want(exitOK, "has gained 1 post since")
}

func TestShownThreadMarksWhatIsReplacedOrCorrected(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.run("thread", "post", "shop", "The mesh retries.", "--by", "dana").want(exitOK)
	f.run("thread", "post", "shop", "It does not.", "--by", "dana", "--reply-to", "4").want(exitOK)
	f.run("steps", "pause", "shop/charge", "--by", "dana").want(exitOK)
	f.run("thread", "show", "shop").want(exitOK,
		"Replaced: the rule in force is post 6.", "Corrected by its author, last in post 5. | The mesh retries.", "revision 2 of shop/charge, by dana In force.")
}
