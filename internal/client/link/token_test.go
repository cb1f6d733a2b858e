package link

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func succeeds(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantToken(t *testing.T, f *TokenFile, want string) {
	t.Helper()
	if header, err := f.GetRequestMetadata(t.Context()); err != nil || header["authorization"] != "Bearer "+want {
		t.Errorf("got %q, %v; want the token %q", header, err, want)
	}
}

func openToken(t *testing.T, path string, log *slog.Logger) *TokenFile {
	t.Helper()
	f, err := OpenTokenFile(File{"--token-file", path}, log)
	succeeds(t, err)
	return f
}

func TestTokenFileIsFollowedAndABadOneLeavesTheLastToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		path := filepath.Join(t.TempDir(), "token")
		succeeds(t, os.WriteFile(path, []byte("first\n"), 0o600))
		f := openToken(t, path, slog.New(slog.NewTextHandler(&log, nil)))
		for _, c := range [][2]string{
			{"\ufeffsecond\r\n", "second"}, {"", "second"}, {" \n", "second"}, {"two words", "second"}, {"\x00\x00", "second"},
			{"\xff\xfe3\x00r\x00d\x00\r\x00\n\x00", "3rd"},
		} {
			succeeds(t, os.WriteFile(path, []byte(c[0]), 0o600))
			time.Sleep(rereadAfter)
			wantToken(t, f, c[1])
		}
		succeeds(t, os.Remove(path))
		time.Sleep(rereadAfter)
		wantToken(t, f, "3rd")
		if text := log.String(); strings.Count(text, "WARN") != 2 || strings.Count(text, "has changed") != 2 || strings.Contains(text, "second") {
			t.Errorf("the log, which is to warn once for each bad spell, and to hold no token:\n%s", text)
		}
	})
}

func TestTokenFileFollowsKubernetesSwapOfLinks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		t.Chdir(t.TempDir())
		mount := func(token string) {
			version := "..version-" + token
			succeeds(t, os.Mkdir(version, 0o700))
			succeeds(t, os.WriteFile(filepath.Join(version, "token"), []byte(token), 0o600))
			succeeds(t, os.Symlink(version, "..data_tmp"))
			succeeds(t, os.Rename("..data_tmp", "..data"))
		}
		mount("one")
		succeeds(t, os.Symlink("..data/token", "token"))
		f := openToken(t, "token", slog.New(slog.DiscardHandler))
		mount("two")
		time.Sleep(rereadAfter)
		wantToken(t, f, "two")
	})
}

func TestRefusedCallIsRepeatedOnlyWithANewerToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "token")
		succeeds(t, os.WriteFile(path, []byte("old"), 0o600))
		f := openToken(t, path, slog.New(slog.DiscardHandler))
		succeeds(t, os.WriteFile(path, []byte("new"), 0o600))
		var sent []Bearer
		for _, code := range []codes.Code{codes.Unavailable, codes.Unauthenticated} {
			err := f.whileReplaced(func() error {
				sent = append(sent, f.current())
				return status.Error(code, "no")
			})
			if status.Code(err) != code {
				t.Errorf("got %v, want %v", err, code)
			}
		}
		if want := []Bearer{"old", "old", "new"}; !slices.Equal(sent, want) {
			t.Errorf("sent %v, want %v", sent, want)
		}
	})
}

func TestTokenInAPipeIsReadOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, w, err := os.Pipe()
		succeeds(t, err)
		defer r.Close()
		_, err = w.WriteString("piped\n")
		succeeds(t, cmp.Or(err, w.Close()))
		var log strings.Builder
		f := openToken(t, fmt.Sprint("/dev/fd/", r.Fd()), slog.New(slog.NewTextHandler(&log, nil)))
		time.Sleep(rereadAfter)
		if wantToken(t, f, "piped"); log.Len() > 0 {
			t.Errorf("the pipe was read again: %s", &log)
		}
	})
}
