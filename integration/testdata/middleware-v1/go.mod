module middleware-v1

go 1.26.0

require github.com/grpc-ecosystem/go-grpc-middleware v1.4.0

// These hold packages that have since moved to modules of their own.
exclude (
	google.golang.org/genproto v0.0.0-20180817151627-c66870c02cf8
	google.golang.org/genproto v0.0.0-20190819201941-24fa4b261c55
	google.golang.org/genproto v0.0.0-20200423170343-7949de9c1215
)
