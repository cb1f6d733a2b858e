package link

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/retryledger/retryledger/internal/protocol/textfile"
)

// rereadAfter is how long a token is used before its file is read again.
const rereadAfter = time.Second

// Bearer sends an access token with every call.
type Bearer string

// ParseToken drops the space around a token, such as a file's last line end. Its error never quotes the text.
func ParseToken(text string) (Bearer, error) {
	text = strings.TrimSpace(text)
	if strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", errors.New("the access token must be one word of printable ASCII")
	}
	return Bearer(text), nil
}

// GetRequestMetadata is the token as a header.
func (b Bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(b)}, nil
}

// RequireTransportSecurity is false because whoever dials makes that check, with an exception for loopback.
func (Bearer) RequireTransportSecurity() bool { return false }

// TokenFile sends the token that a file holds now. It reads by the path and compares the
// text, so it follows a rename or a swap of links as it does a write.
type TokenFile struct {
	file File
	log  *slog.Logger
	// readOnce is for a pipe, on which a second read would wait or take another's input.
	readOnce bool
	// reading is held during a read, so that an older one never replaces a newer.
	reading sync.Mutex
	last    atomic.Pointer[tokenRead]
}

type tokenRead struct {
	// token is from an earlier read, if this one failed.
	token  Bearer
	at     time.Time
	failed bool
}

// OpenTokenFile fails unless the file holds a token. Later failures are only logged.
func OpenTokenFile(f File, log *slog.Logger) (*TokenFile, error) {
	token, err := readToken(f)
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(f.Path)
	t := &TokenFile{file: f, log: log, readOnce: err == nil && !info.Mode().IsRegular()}
	t.last.Store(&tokenRead{token: token, at: time.Now()})
	return t, nil
}

func readToken(f File) (Bearer, error) {
	text, err := textfile.Read(f.Path)
	var token Bearer
	if err == nil {
		token, err = ParseToken(text)
	}
	if err == nil && token == "" {
		err = fmt.Errorf("%s is empty", f.Path)
	}
	if err != nil {
		return "", fmt.Errorf("%s: %w", f.Setting, err)
	}
	return token, nil
}

// DialOptions make a connection bear the token, and repeat a unary call that was refused for an older one.
func (t *TokenFile) DialOptions() []grpc.DialOption {
	return []grpc.DialOption{grpc.WithPerRPCCredentials(t), grpc.WithChainUnaryInterceptor(t.repeatRefused)}
}

// GetRequestMetadata is the token as a header.
func (t *TokenFile) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	return t.current().GetRequestMetadata(ctx)
}

// RequireTransportSecurity is as for [Bearer].
func (*TokenFile) RequireTransportSecurity() bool { return false }

// current makes no caller wait for another's read.
func (t *TokenFile) current() Bearer {
	if time.Since(t.last.Load().at) >= rereadAfter && t.reading.TryLock() {
		defer t.reading.Unlock()
		t.reread()
	}
	return t.last.Load().token
}

// reread keeps the last token while the file is missing, empty or garbled, as it may be while it is replaced.
func (t *TokenFile) reread() {
	if t.readOnce {
		return
	}
	last := t.last.Load()
	token, err := readToken(t.file)
	if err != nil {
		if token = last.token; !last.failed {
			t.log.Warn("cannot read the access token again, so the last one stays in use", "error", err)
		}
	} else if token != last.token {
		t.log.Info("the access token has changed", "file", t.file.Path)
	}
	t.last.Store(&tokenRead{token: token, at: time.Now(), failed: err != nil})
}

// whileReplaced makes a call again if the ledger refuses its token and the file has another by
// now. That is safe: the ledger refuses a write before it begins. A nil TokenFile calls once.
func (t *TokenFile) whileReplaced(call func() error) error {
	if t == nil {
		return call()
	}
	for {
		sent := t.current()
		err := call()
		if !RefusesToken(err) {
			return err
		}
		t.reading.Lock()
		t.reread()
		t.reading.Unlock()
		if t.last.Load().token == sent {
			return err
		}
	}
}

func (t *TokenFile) repeatRefused(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return t.whileReplaced(func() error { return invoke(ctx, method, req, reply, cc, opts...) })
}
