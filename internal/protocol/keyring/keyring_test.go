package keyring_test

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
)

var (
	oldBytes, newBytes   = []byte("an old key, for these tests only"), []byte("a new key, for these tests only?")
	oldSecret, newSecret = base64.StdEncoding.EncodeToString(oldBytes), base64.StdEncoding.EncodeToString(newBytes)

	op     = &pb.OperationKey{Step: "checkout/charge", Scope: "a:b", Id: "c"}
	reply  = &pb.Reply{Kind: &pb.Reply_Data{Data: []byte("card 4242")}}
	digest = fingerprint.Digest{Sum: fingerprint.Function([]byte("some")).Sum, Whole: fingerprint.Function([]byte("all")).Sum}

	otherOps = []*pb.OperationKey{
		{Step: "checkout/refund", Scope: "a:b", Id: "c"},
		{Step: "checkout/charge", Scope: "", Id: "c"},
		{Step: "checkout/charge", Scope: "a:b", Id: "d"},
		{Step: "checkout/charge", Scope: "a", Id: "b:c"},
		{Step: "checkout/charge", Scope: "a:", Id: "bc"},
	}
)

func parse(t testing.TB, lines ...string) *keyring.Ring {
	t.Helper()
	ring, err := keyring.Parse([]byte(strings.Join(lines, "\n")))
	if err != nil {
		t.Fatal(err)
	}
	return ring
}

func encode(t testing.TB, ring *keyring.Ring, reply *pb.Reply) *pb.Result {
	t.Helper()
	result, err := ring.Encode(op, reply)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func sign(t *testing.T, ring *keyring.Ring, keyID string, op *pb.OperationKey) *pb.Fingerprint {
	t.Helper()
	f, err := ring.Fingerprint(keyID, op, digest)
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func wantReply(t *testing.T, ring *keyring.Ring, result *pb.Result, want *pb.Reply) {
	t.Helper()
	if got, err := ring.Decode(op, result); err != nil || !proto.Equal(got, want) {
		t.Errorf("got %v, %v, want %v", got, err, want)
	}
}

func TestEveryReplyComesBackAsItWas(t *testing.T) {
	t.Parallel()
	random := rand.NewChaCha8([32]byte{})
	for _, ring := range []*keyring.Ring{nil, parse(t, "old="+oldSecret)} {
		for _, size := range []int{0, 1, 15, 16, 17, 1 << 20} {
			data := make([]byte, size)
			_, _ = random.Read(data)
			for _, want := range []*pb.Reply{
				{Kind: &pb.Reply_Data{Data: data}},
				{Kind: &pb.Reply_Status{Status: data}},
				{Kind: &pb.Reply_Http{Http: &pb.HttpReply{Status: 201, Body: data}}},
			} {
				wantReply(t, ring, encode(t, ring, want), want)
			}
		}
	}
}

func TestSealedResultShowsNeitherTheReplyNorARepeat(t *testing.T) {
	t.Parallel()
	ring := parse(t, "old="+oldSecret)
	first, second := encode(t, ring, reply), encode(t, ring, reply)
	if bytes.Contains(first.Data, reply.GetData()) || bytes.Equal(first.Data, second.Data) {
		t.Errorf("the results are %q and %q", first.Data, second.Data)
	}
}

func TestResultsAndFingerprintsAreBoundToTheirOperation(t *testing.T) {
	t.Parallel()
	ring := parse(t, "old="+oldSecret)
	result, own := encode(t, ring, reply), sign(t, ring, "old", op)
	if bytes.Equal(own.Digest, digest.Sum) || bytes.Equal(own.WholeDigest, digest.Whole) || bytes.Equal(own.Digest, own.WholeDigest) {
		t.Errorf("%v is not keyed", own)
	}
	for _, other := range otherOps {
		if got, err := ring.Decode(other, result); err == nil {
			t.Errorf("%v read %v", other, got)
		}
		if f := sign(t, ring, "old", other); bytes.Equal(f.Digest, own.Digest) || bytes.Equal(f.WholeDigest, own.WholeDigest) {
			t.Errorf("%v has the same fingerprint", other)
		}
	}
}

func TestAlteredResultIsRefused(t *testing.T) {
	t.Parallel()
	ring := parse(t, "old="+oldSecret, "new="+newSecret)
	good := encode(t, ring, reply)
	altered := []*pb.Result{
		{Scheme: good.Scheme, KeyId: "new", Data: good.Data},
		{Scheme: good.Scheme, Data: good.Data},
		{Scheme: "aes256gcm-v2", KeyId: good.KeyId, Data: good.Data},
		{Scheme: good.Scheme, KeyId: good.KeyId, Data: append(bytes.Clone(good.Data), 0)},
		{},
		nil,
	}
	for bit := range 8 * len(good.Data) {
		flipped := proto.CloneOf(good)
		flipped.Data[bit/8] ^= 1 << (bit % 8)
		altered = append(altered, flipped, &pb.Result{Scheme: good.Scheme, KeyId: good.KeyId, Data: good.Data[:bit/8]})
	}
	for _, result := range altered {
		if got, err := ring.Decode(op, result); err == nil {
			t.Errorf("%v was read as %v", result, got)
		}
	}
}

func TestMissingKeyIsNamedAndToldFromAWrongOne(t *testing.T) {
	t.Parallel()
	result := encode(t, parse(t, "old="+oldSecret), reply)
	for _, ring := range []*keyring.Ring{nil, parse(t, "new="+newSecret)} {
		_, decodeErr := ring.Decode(op, result)
		_, signErr := ring.Fingerprint("old", op, digest)
		for _, err := range []error{decodeErr, signErr} {
			if !errors.Is(err, keyring.ErrMissingKey) || !strings.Contains(err.Error(), `"old"`) {
				t.Errorf("got %v, want the missing key by name", err)
			}
		}
	}
	if _, err := parse(t, "old="+newSecret).Decode(op, result); err == nil || errors.Is(err, keyring.ErrMissingKey) {
		t.Errorf("with another key of that name: got %v", err)
	}
}

func TestRotationKeepsOlderOperationsReadable(t *testing.T) {
	t.Parallel()
	before, after := parse(t, "old="+oldSecret), parse(t, "new="+newSecret, "old="+oldSecret)
	for _, earlier := range []*keyring.Ring{nil, before} {
		wantReply(t, after, encode(t, earlier, reply), reply)
		if got, want := sign(t, after, earlier.Primary(), op), sign(t, earlier, earlier.Primary(), op); !proto.Equal(got, want) {
			t.Errorf("under key %q: got %v, want %v", earlier.Primary(), got, want)
		}
	}
	if got := encode(t, after, reply).KeyId; got != "new" {
		t.Errorf("a new result is under key %q", got)
	}
	if bytes.Equal(sign(t, after, "new", op).Digest, sign(t, after, "old", op).Digest) {
		t.Error("two keys give one fingerprint")
	}
}

func TestKeyRingIsReadAsEditorsSaveIt(t *testing.T) {
	t.Parallel()
	result := encode(t, parse(t, "old="+oldSecret), reply)
	plain := "# keys\nnew=" + newSecret + "\n\nold=" + oldSecret + "\n"
	for name, text := range map[string]string{
		"no last newline": strings.TrimSpace(plain),
		"CRLF":            strings.ReplaceAll(plain, "\n", "\r\n"),
		"CR":              strings.ReplaceAll(plain, "\n", "\r"),
		"quotes":          `new="` + newSecret + "\"\nold='" + oldSecret + "'",
		"comments":        strings.ReplaceAll(plain, "\n", " # a note\n"),
		"byte order mark": "\ufeff" + plain,
		"UTF-16":          "\xff\xfe" + strings.Join(strings.Split(plain, ""), "\x00") + "\x00",
		"joined files":    strings.ReplaceAll(plain, "old=", "\ufeffold="),
		"spaces":          strings.NewReplacer("\n", " \n\t", "new=", "new = ").Replace(plain),
	} {
		t.Run(name, func(t *testing.T) {
			ring := parse(t, text)
			wantReply(t, ring, result, reply)
			if ring.Primary() != "new" {
				t.Errorf("the first key is %q", ring.Primary())
			}
		})
	}
}

func TestParseErrorsNameTheLineAndNeverQuoteIt(t *testing.T) {
	t.Parallel()
	unpadded := strings.TrimRight(oldSecret, "=")
	for text, want := range map[string]string{
		"":                      "no keys",
		"# old=" + oldSecret:    "no keys",
		oldSecret:               "line 1",
		"\r\n\r\n=" + oldSecret: "line 3",
		"old: " + oldSecret:     "line 1",
		oldSecret + "=old":      "line 1",
		"old=" + unpadded:       "line 1",
		"old=" + oldSecret[:24]: "line 1",
		"old=":                  "line 1",
		"o\x00l\x00d\x00":       "UTF-16",
		"old=" + oldSecret + "\nold=" + newSecret:                 "line 2",
		unpadded + "=" + newSecret + "\n" + oldSecret + newSecret: "line 2",
	} {
		ring, err := keyring.Parse([]byte(text))
		if ring != nil || err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), oldSecret[:8]) {
			t.Errorf("%q: got %v, want %q and no secret", text, err, want)
		}
	}
}

func TestPrintingARingShowsNoSecret(t *testing.T) {
	t.Parallel()
	ring := parse(t, "old="+oldSecret)
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%x"} {
		secret := strings.TrimPrefix(strings.Trim(fmt.Sprintf(verb, oldBytes), "[]{}"), "byte{")
		if got := fmt.Sprintf(verb, ring); strings.Contains(got, secret) || strings.Contains(got, string(oldBytes)) {
			t.Errorf("%s prints %s", verb, got)
		}
	}
}

func FuzzParsedRingWorksAndErrorsQuoteNothing(f *testing.F) {
	f.Add("old=" + oldSecret)
	f.Add("\ufeff# keys\r\nnew = " + newSecret + "\r\nold=" + oldSecret)
	f.Add(oldSecret + newSecret + "\n" + oldSecret + newSecret)
	f.Fuzz(func(t *testing.T, text string) {
		ring, err := keyring.Parse([]byte(text))
		if err == nil {
			wantReply(t, ring, encode(t, ring, reply), reply)
		} else if strings.Contains(err.Error(), oldSecret[:8]) || strings.Contains(err.Error(), newSecret[:8]) {
			t.Errorf("the error quotes a secret: %v", err)
		}
	})
}
