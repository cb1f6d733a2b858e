package cli

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestWrongCallExitsWithTwoAndNamesTheMistake(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for line, want := range map[string]string{
		"ops shw":                                   `no command "shw"`,
		"ops list --colour":                         "unknown flag: --colour",
		"ops list --json --csv":                     "not both",
		"ops list --state lost":                     `"lost" is not a state: use pending,`,
		"ops list --state=":                         "--state is empty",
		"ops list --step=":                          "--step is empty",
		"ops list --finding odd":                    `"odd" is not a finding`,
		"ops list --older-than 10":                  "an age such as 10m",
		"ops list --older-than 2h --newer-than 1h":  "nothing is both",
		"ops list --timeout 0s":                     "above zero",
		"ops show shop/charge":                      "missing ID",
		"ops show charge 1":                         "workflow/name",
		"ops show shop/charge café":                 "printable ASCII",
		"ops show shop/charge 1 2":                  `unexpected argument "2"`,
		"ops resolve":                               "missing STEP and ID",
		"ops resolve shop/charge 1 --why x":         "missing --as",
		"ops resolve shop/charge 1 --as failed":     "missing --why",
		"ops resolve shop/charge 1 --as ok --why x": "use completed, failed, not-applied or cancelled",
		"ops resolve shop/charge 1 --as failed --why x --version 0": "--version must be",
		"ops resolve shop/charge 1 --as completed --why x --reply=": "--reply is empty",
		"ops resolve --from a.csv --scope s":                        "each row gives its own",
		"ops erase shop/charge 1":                                   "missing --why",
		"ops settlements":                                           "missing STEP",
		"apply":                                                     "missing FILE",
		"steps shop/charge --workflow shop":                         "not both",
	} {
		f.run(strings.Fields(line)...).want(exitWrongCall, want, "--help")
	}
	runLine(t.Context(), t, "", "aply").want(exitWrongCall, `unknown command "aply"`, "apply")
	runLine(t.Context(), t, "", "lint").want(exitWrongCall, "missing FILE")
}

func TestHelpAndVersionNeedNoServer(t *testing.T) {
	t.Parallel()
	runLine(t.Context(), t, "").want(exitOK, "Available Commands", "ops")
	runLine(t.Context(), t, "", "ops").want(exitOK, "resolve")
	runLine(t.Context(), t, "", "version").want(exitOK, "retryledger "+version())
	runLine(t.Context(), t, "", "version", "--json").want(exitOK, `"version": "`+version())
}

func TestSafeSpellsOutWhatATerminalWouldActOn(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		"plain, naïve 注文 \\ \"":  "plain, naïve 注文 \\ \"",
		"\x1b[2Jcleared":         `\x1b[2Jcleared`,
		"one\r\ntwo\tthree\b":    `one\r\ntwo\tthree\b`,
		"\u009b31m\x7f":          `\u009b31m\x7f`,
		"abc\u202edef\u2066":     `abc\u202edef\u2066`,
		"zero\u200bwidth\u2028":  `zero\u200bwidth\u2028`,
		"cut\xe2\x80 and \ufffd": `cut\xe2\x80 and ` + "\ufffd",
	} {
		if got := safe(text); got != want {
			t.Errorf("safe(%q) = %q, want %q", text, got, want)
		}
	}
}

func TestJSONEscapesWhatATerminalWouldActOnAndLosesNothing(t *testing.T) {
	t.Parallel()
	const text = "é<\x1b\u009b\u202e\U000e0041"
	var out strings.Builder
	if err := printJSON(&out, text); err != nil {
		t.Fatal(err)
	}
	if want := `"é<\u001b\u009b\u202e\udb40\udc41"` + "\n"; out.String() != want {
		t.Errorf("printed %s, want %s", out.String(), want)
	}
	var back string
	if err := json.Unmarshal([]byte(out.String()), &back); err != nil || back != text {
		t.Errorf("read back %q, %v", back, err)
	}
}
